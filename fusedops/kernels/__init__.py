"""Pure functions of arrays. All tuning and every choice of back end happens here."""
