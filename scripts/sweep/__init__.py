"""`parallelize()` against the unsplit model, on tiny random versions of timm's and Transformers' vision towers.

Only the public interface of vlm_tp_patch is used, so the sweep can judge any release of it.
"""
