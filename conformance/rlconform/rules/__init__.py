"""The rules, one file per topic. Modules whose name starts with an underscore hold what several topics share."""
