"""Guards on saving, caching and reloading weights, whose layout has to stay stock's."""
