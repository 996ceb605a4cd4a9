"""`vlm-tp-patch bench --requests`: end-to-end requests, with stock, the shim and any other settings taking turns.

| File | Job |
| --- | --- |
| `rounds.py` | starts each side, and runs the workloads on it in rounds |
| `sides.py`, `best_flags.py` | what is compared |
| `server.py`, `offline.py` | a side as `vllm serve`, or as `LLM` |
| `workloads.py`, `traffic.py`, `request_file.py` | which requests are sent, and in what pattern |
| `session.py`, `stages.py` | sends and times them; where a server's time went |
| `summary.py`, `report.py` | ratios with their spread; the text |
"""
