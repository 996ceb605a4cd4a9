"""One file for each way to divide a call, and the choice among them."""
