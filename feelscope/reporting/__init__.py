"""Drawing figures and writing pages and tables. Nothing is decided here.

`setting.py`, `summary.py` and `cautions.py` write the page's opening.
"""
