"""The server behind `deepseed serve`: a standalone dashboard with live updates, which also receives pushed runs."""
