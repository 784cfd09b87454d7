"""The report: runs are loaded, analysed, and written as tables and one page."""
