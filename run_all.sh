#!/usr/bin/env bash
# Sets up .venv if needed, then runs one of the project's commands.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=$root/.venv/bin/python
export PYTHONSAFEPATH=1  # a tools.py in the working folder must not hide ours

usage() {
  cat <<'TEXT'
usage: ./run_all.sh [FLAGS]            run the experiments of both papers, and build the report
       ./run_all.sh demo [FLAGS]       train Dreamer with partial models on Reacher, then draw its learning curve
       ./run_all.sh report FOLDER...   build the report from finished runs
       ./run_all.sh wandb FOLDER...    upload finished runs, and build a wandb Report
       ./run_all.sh bench [FLAGS]      time every script
       ./run_all.sh cuda [FLAGS]       check every script on a GPU, then time it there with and without --compile
       ./run_all.sh test [FLAGS]       run the tests
Each takes --help. Set PYTHON to choose the interpreter that makes .venv.
TEXT
}

# dm_control needs labmaze, which has no wheel for Python 3.13.
supported() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; }

find_python() {
  local candidates=(python3 python3.12 python3.11 python)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if supported "$candidate"; then echo "$candidate" && return; fi
  done
  echo "error: Python 3.11 or 3.12 is needed: install one, or set PYTHON to its path" >&2
  return 1
}

set_up() {
  # The stamp is written last and names this folder, so a broken-off install or a moved checkout is set up again.
  local stamp=$root/.venv/installed wanted base
  wanted=$(echo "$root" && cat "$root/requirements.txt" "$root/pyproject.toml")
  if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then return; fi
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    base=$(find_python)
    "$base" -m venv "$root/.venv"
  fi
  echo "Installing requirements.txt into .venv" >&2
  (cd "$root" && "$python" -m pip install -r requirements.txt >&2)  # on Linux, torch brings gigabytes for CUDA
  echo "$wanted" >"$stamp"
}

demo() {
  local folder previous="" word
  folder=runs/demo-$(date +%Y%m%d-%H%M%S)
  for word in "$@"; do
    case $previous in --run[-_]dir) folder=$word ;; esac
    case $word in
      --run[-_]dir=*) folder=${word#*=} ;;
      -h | --help) exec "$python" "$root/algos/dreamer_pm_scimp.py" "$@" ;;
    esac
    previous=$word
  done
  "$python" "$root/algos/dreamer_pm_scimp.py" --env reacher-loca --run-dir "$folder" "$@"
  "$python" -m tools.plot "$folder"
}

check_cuda() {
  local bench=("$python" -m tools.bench.scripts --device cuda --parts scripts --preset paper --compile "$@")
  case " $* " in *" -h "* | *" --help "*) exec "${bench[@]}" ;; esac
  "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: torch finds no CUDA GPU")'
  "$python" -m pytest "$root/tests/test_cuda.py"
  "${bench[@]}"
}

case ${1:-} in
  demo) set_up; demo "${@:2}" ;;
  test) set_up; cd "$root"; OMP_NUM_THREADS=1 exec "$python" -m pytest -n 2 --dist worksteal "${@:2}" ;;
  cuda) set_up; check_cuda "${@:2}" ;;
  report) set_up; exec "$python" -m tools.report.build "${@:2}" ;;
  bench) set_up; exec "$python" -m tools.bench.scripts "${@:2}" ;;
  wandb) set_up; exec "$python" -m tools.report.wandb_report "${@:2}" ;;
  -h | --help) usage; set_up; exec "$python" -m tools.launch.run_all --help ;;
  "" | -*) set_up; exec "$python" -m tools.launch.run_all "$@" ;;
  *) usage >&2 && exit 2 ;;
esac
