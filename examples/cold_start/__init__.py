"""The cold-start experiment of the STATIC paper, from two tables to a table of recall."""
