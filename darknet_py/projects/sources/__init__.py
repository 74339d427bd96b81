"""A reader for each way of labelling pictures. All give the plain records of `records.py`, and check nothing."""
