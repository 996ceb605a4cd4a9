"""Install the newest tested vLLM and this checkout into .venvs/, and run `vlm-tp-patch verify` with any arguments."""

import os
import sys

import environments

command = environments.create(environments.NEWEST).with_name("vlm-tp-patch")
os.execv(command, [str(command), "verify", *sys.argv[1:]])
