"""Records what a processor does to pixels, as a graph, without computing any."""
