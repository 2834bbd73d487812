"""The rules. Plain values go in and come out: there is no I/O, clock, logger or mutex here."""
