"""MATEX_BATCH=local: each rank feeds its own batch."""
