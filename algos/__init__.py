import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # under `python -m`, the working folder's envs/ must not hide ours
