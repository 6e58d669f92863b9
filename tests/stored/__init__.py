"""Files that rnnkit 0.1.0 wrote, which every later version must open with the same results."""
