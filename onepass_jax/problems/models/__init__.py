"""What is known of a problem's gradient, a class for each case. `base` has the interface."""
