"""`oddfleet verify`: runs a script alone and on several ranks, and compares what it trains."""
