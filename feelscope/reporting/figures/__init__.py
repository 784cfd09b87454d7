"""The kinds of figure, drawn with matplotlib."""
