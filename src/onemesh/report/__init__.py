"""The HTML report. A module gives one section's data, and the script of its name draws it. Start with `page.py`."""
