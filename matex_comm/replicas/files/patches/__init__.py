"""The patches that send each library's file calls through the router."""
