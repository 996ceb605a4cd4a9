"""Process groups and collectives, and the protocol that keeps one rank's failure from hanging its peers.

| Code that can fail | Runs inside | After an error on one rank |
| --- | --- | --- |
| between collectives | `sync.run_on_all_ranks` | all ranks raise it, and the executor can fall back |
| around all-gathers of known sizes | `scheduled.run_scheduled` | that rank still sends, and then all refuse |
| around vLLM's all-reduces | `sync.run_or_fall_back` | `Group.abort` ends the worker; if all failed alike, stock runs |

A rank that is stuck without raising is left to vLLM's own time limit, except at start-up.
"""
