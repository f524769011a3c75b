"""Where examples come from. `kinds` has a class for each way, behind one interface."""
