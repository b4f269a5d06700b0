"""The dashboard's front end, which draws the figures: HTML, CSS and ES modules, with no build step."""
