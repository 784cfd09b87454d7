"""What a language model says under pressure, beside what it represents."""
