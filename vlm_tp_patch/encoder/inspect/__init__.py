"""Finds a model's towers, a layer's projections and a call's items. Validation confirms each guess."""
