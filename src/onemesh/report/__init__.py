"""The HTML report. Each module gives the data of one section, and the script of the same name draws it."""
