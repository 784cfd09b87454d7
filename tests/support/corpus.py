"""Small corpora with a planted effect: each feeling's stories use letters of their own."""

import json
import random

LETTERS = {"calm": "abc", "desperate": "XYZ", "proud": "123"}
TOPICS = ["sea", "town", "farm", "hill"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def scribble(draw, letters):
    return "".join(draw.choices(letters + "mnopq.", k=draw.randint(20, 40)))


def planted_stories(letters=LETTERS, topics=TOPICS, per_topic=4, seed=0):
    draw = random.Random(seed)
    return [
        {"emotion": feeling, "topic": topic, "text": f"{topic} {scribble(draw, own * 5)}"}
        for feeling, own in letters.items()
        for topic in topics
        for _ in range(per_topic)
    ]


def neutral_texts(count=20):
    draw = random.Random(1)
    return [{"text": scribble(draw, "defghijkl RSTUV789")} for _ in range(count)]
