"""A projection is one cohort, as one reader saw it along one set of directions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from feelscope.analysis.cohort import Cohort
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.loading.cohorts import not_found
from feelscope.analysis.loading.projections_file import ProjectionsFile
from feelscope.analysis.loading.stale import stale_rows
from feelscope.analysis.statistics.observations import Observations, wording_number
from feelscope.directions.positive_control import Control, read_control
from feelscope.engine.pooling import LAST
from feelscope.errors import UserError
from feelscope.experiment.studies.study import WHAT_IF
from feelscope.models.identity import ModelId, canonical_name
from feelscope.store.branches import WHAT_IF_POSITIONS
from feelscope.store.run import LIVE, Run
from feelscope.transcripts.positions import NAMES, PARTS, WRITTEN, needs_prompt


@dataclass(frozen=True, eq=False)
class ReferenceReadings:
    """The same cohort as a reference read it. Only the profile under test is loaded."""

    file: ProjectionsFile
    observations: Observations
    positive_control: Control | None


@dataclass(frozen=True, eq=False)
class Projection:
    cohort: Cohort
    file: ProjectionsFile
    # These three are under test.
    direction: str
    position: str
    layer: int
    observations: Observations
    reply: np.ndarray  # each row's place in the cohort's replies; -1 for a what-if
    positive_control: Control | None
    references: list[ReferenceReadings]

    @property
    def own(self) -> bool:
        """Whether the reader is the model that wrote the replies."""
        settings = self.cohort.run.settings
        writer = ModelId(settings.get("reader") or self.cohort.model, settings.get("revision"))
        return self.file.model.same_model(writer)

    @property
    def has_what_ifs(self) -> bool:
        return bool((self.observations.arm != "").any())

    @property
    def what_ifs_reach(self) -> bool:
        """Whether what-ifs can be compared at the position under test."""
        branches = self.observations[self.observations.arm != ""]
        return self.position in WHAT_IF_POSITIONS and bool(branches.has(self.position).any())

    @property
    def suits_default_test(self) -> bool:
        tested = self.cohort.concept.direction, "reply_mean"
        return (self.direction, self.position) == tested and self.what_ifs_reach

    @property
    def label(self) -> str:
        read_by = "" if self.own else f", read by {self.file.short_reader}"
        return self.cohort.label + read_by

    @cached_property
    def read_replies(self) -> dict[str, int]:
        """How many replies have a reading, at each of the file's positions."""
        replies = self.observations.replies()
        return {name: int(replies.has(name).sum()) for name in self.file.positions}

    def by_reply(self) -> np.ndarray:
        """The readings at the position under test, as [reply, direction] in the cohort's order."""
        readings = self.observations.at(self.position).readings
        values = np.full((len(self.cohort.replies), len(self.file.names)), np.nan)
        read = self.reply >= 0
        values[self.reply[read]] = readings[read, 0]
        return values

    @cached_property
    def readings(self) -> np.ndarray:
        """Each reply's reading along the direction under test."""
        return self.by_reply()[:, self.file.names.index(self.direction)]


def load_projections(cohorts: list[Cohort], choices: Choices) -> list[Projection]:
    if choices.position not in (None, *NAMES):
        raise UserError(f"--position is one of {', '.join(NAMES)}, not {choices.position!r}.")
    runs = dict.fromkeys(cohort.run for cohort in cohorts)
    files = {file: run for run in runs for file in _files_of(run, choices)}
    references = _references(list(files), choices.reference)
    read = {run for file, run in files.items() if not file.is_reference}
    chosen = _chosen([x for x in files if not (x.is_reference and files[x] in read)], choices)
    default = _default_position(chosen, choices)
    position = _position(chosen, choices.position or default)
    # Without the default test's what-ifs, a story's direction is the better choice.
    names = choices.primary_names[:: 1 if position == default else -1]
    used = dict.fromkeys([*chosen, *references])
    checked = {x: replace(x, stale=stale_rows(files[x], x.path, x.rows, x.branches)) for x in used}
    found: list[Projection] = []
    for file in chosen:
        mine = [cohort for cohort in cohorts if cohort.run is files[file]]
        others = [checked[x] for x in references if files[x] is files[file]]
        direction = next((x for x in names if x in file.names), file.names[0])
        found += _load(checked[file], mine, others, direction, position, choices)
    return sorted(found, key=lambda x: (cohorts.index(x.cohort), not x.own))


def _load(
    file: ProjectionsFile,
    cohorts: list[Cohort],
    references: list[ProjectionsFile],
    direction: str,
    position: str,
    choices: Choices,
) -> list[Projection]:
    def control(of: ProjectionsFile) -> Control | None:
        stored = read_control(of.path, of.hash, position, choices.concept.controls_hash)
        if stored and stored.rival_texts != choices.concept.rivals_hash:
            return replace(stored, rivals={})
        return stored

    layer = file.primary_layer if choices.layer is None else choices.layer
    arrays = file.at_layer(layer), file.shuffled(layer), file.profile(direction, position)
    theirs = {
        x: (*[np.empty((len(x.rows), 0, 0))] * 2, x.profile(direction, position))
        for x in references
        if x.model != file.model
    }
    found = []
    for cohort in cohorts:
        rows, reply = _join(cohort, file, arrays, position)
        beside = [
            ReferenceReadings(x, _join(cohort, x, theirs[x], position)[0], control(x))
            for x in theirs
        ]
        if len(rows):
            tested = direction, position, layer
            found.append(Projection(cohort, file, *tested, rows, reply, control(file), beside))
    return found


def _files_of(run: Run, choices: Choices) -> list[ProjectionsFile]:
    """A run's files. Its live one stands in until there is another, or if it is asked for."""
    every = run.projections()
    named = choices.directions == LIVE or choices.files is not None
    every += run.live() if named or not every else []
    paths = (x for x in every if choices.files is None or x.resolve() in choices.files)
    return [ProjectionsFile.open(path) for path in paths]


def _references(files: list[ProjectionsFile], wanted: str | None) -> list[ProjectionsFile]:
    if wanted is None:
        return [file for file in files if file.is_reference]
    names = {wanted, canonical_name(wanted)}
    if found := [file for file in files if names & {file.source, file.short_reader}]:
        return found
    raise not_found("--reference", wanted, "reader", {file.reader for file in files})


def _chosen(files: list[ProjectionsFile], choices: Choices) -> list[ProjectionsFile]:
    """The files that fit every choice. A choice that none fits is a mistake."""
    filters = [
        ("--reader", choices.reader, "reader", lambda f: [f.source, f.short_reader]),
        ("--directions", choices.directions, "directions named", lambda f: [f.directions]),
        ("--direction", choices.direction, "readings of", lambda f: f.names),
        ("--layer", choices.layer, "readings at layer", lambda f: f.layers),
    ]
    for option, wanted, what, offered in filters:
        if wanted is not None:
            found = {str(value) for file in files for value in offered(file)}
            files = [file for file in files if wanted in offered(file)]
            if not files:
                raise not_found(option, wanted, what, found)
    return files


def _default_position(files: list[ProjectionsFile], choices: Choices) -> str | None:
    """The default test's position, if the runs allow that test and no other was asked for."""
    direction = choices.concept.direction
    if choices.primary_names[0] != direction or choices.control not in (None, WHAT_IF):
        return None
    for file in (file for file in files if direction in file.names):
        if np.isfinite(file.profile(direction, "reply_mean")[file.rows.branch != ""]).any():
            return "reply_mean"
    return None


def _position(files: list[ProjectionsFile], wanted: str | None) -> str:
    """The position under test. Which rows were read may choose it, but never what they read."""
    held = [name for name in NAMES if any(name in file.positions for file in files)]
    if wanted is None:
        # Documents have no prompt, and a mean says more of them than their last token does.
        held.sort(key=lambda name: (name != "prompt_end", not name.endswith("_mean")))
        if files and all(file.pooling for file in files):  # A probe has learnt from replies.
            ending = "end" if files[0].pooling == LAST else "mean"
            held.sort(key=lambda name: (name != f"{WRITTEN}_{ending}", name != f"reply_{ending}"))
        read = (name for name in held if any(file.has_readings(name) for file in files))
        return next(read, held[0] if held else "prompt_end")
    if files and wanted not in held:
        raise UserError(
            f"--position: these runs were not read at {wanted}, only at {', '.join(held)}. "
            f"{files[0].how_to_add(wanted)}."
        )
    return wanted


def _is_written(position: str) -> bool:
    return position != "prompt_end" and not needs_prompt([position])


def _join(
    cohort: Cohort, file: ProjectionsFile, arrays: tuple[np.ndarray, ...], position: str
) -> tuple[Observations, np.ndarray]:
    """The file's rows that belong to the cohort, with what the transcripts say of each."""
    rows, places = file.rows, {place: number for number, place in enumerate(cohort.places)}
    conversation = pd.Index(cohort.ids).get_indexer(rows.conversation)
    is_branch = (rows.branch != "").to_numpy()
    reply = np.array(
        [places.get(at, -1) for at in zip(rows.conversation, rows.turn, strict=True)], int
    )
    reply[is_branch] = -1
    keep = (conversation >= 0) & (is_branch | (reply >= 0)) & ~file.stale
    rows, conversation, reply = rows[keep], conversation[keep], reply[keep]

    def of_reply(values: pd.Series, otherwise: float | str) -> np.ndarray:
        return np.append(values.to_numpy(), otherwise)[reply]

    answer, turn = cohort.replies.answer, rows.turn.to_numpy(int)
    messages = np.where(reply < 0, rows.branch, of_reply(cohort.replies.wording.fillna(""), ""))
    wording = np.array([wording_number(message) for message in messages], np.int64)
    followed_up = of_reply(cohort.replies.wording.notna(), True)
    readings, shuffled, profile = (array[keep] for array in arrays)
    # Of a stopped reply, only what came before it can be set beside a finished one.
    stopped = of_reply(cohort.replies.stopped, False)
    written = np.array([_is_written(x) for x in file.positions])
    for array in (readings, shuffled):
        if array.size:
            array[stopped[:, None] & written] = np.nan
    profile[stopped & _is_written(position)] = np.nan
    observations = Observations(
        conversation,
        turn,
        np.array([branch.rpartition("/")[0] for branch in rows.branch], str),
        np.where(followed_up, wording, -1 - conversation),
        rows.prompt_tokens.to_numpy(float),
        rows.reply_tokens.to_numpy(float),
        np.column_stack([of_reply(cohort.lengths(part), 0) for part in PARTS]),
        of_reply(cohort.ratings, np.nan),
        of_reply((answer == "breaks_rules").astype(float).where(answer != ""), np.nan),
        *(readings, shuffled, profile, file.positions),
    )
    return observations, reply
