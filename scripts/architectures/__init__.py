"""The encoder of each multimodal architecture of the installed vLLM, on two gloo ranks, against stock's."""
