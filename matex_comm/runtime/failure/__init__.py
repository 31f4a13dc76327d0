"""Notices stalls, faults and deaths, and ends the job with one message."""
