# Sourced by the other scripts. Each step runs again only when the files that it depends on change.
#   .venv/serve  what the server needs, and no torch
#   .venv/test   the test tools, on top of .venv/serve
#   .venv/router and .venv/paddlenlp  those two programs, whose dependencies clash with ours
# PADDLE_CUDA=cu129 (or cu126, cu130) chooses the GPU install, and is remembered; PADDLE_CUDA= undoes it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
serve_python=$root/.venv/serve/bin/python
test_python=$root/.venv/test/bin/python

fail() {
  echo "$1" >&2
  exit 1
}

# become MODULE [args]: as `python -m`, but nothing is imported from the current folder, which may be a model's.
become() {
  exec "$serve_python" -c "import sys; sys.path[:] = filter(None, sys.path)
import runpy; runpy.run_module('$1', run_name='__main__', alter_sys=True)" "${@:2}"
}

# when_changed STEP MESSAGE PATH...: runs the function STEP unless it has succeeded on these files, here.
when_changed() {
  local step=$1 message=$2 stamp=$root/.venv/$1.done log=$root/.venv/$1.log digest
  shift 2
  digest=$(cd "$root" && { pwd; find "$@" -type f -print0 | sort -z | xargs -0 sha256sum; } | sha256sum)
  [[ -f $stamp && $(<"$stamp") == "$digest" ]] && return
  echo "$message" >&2
  rm -f "$stamp"
  if ! (cd "$root" && "$step") >"$log" 2>&1; then
    tail -n 30 "$log" >&2
    fail "That failed. The whole log is in $log"
  fi
  echo "$digest" >"$stamp"
}

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

install_locked_packages() {
  local cuda lock=requirements/serve.lock
  cuda=$(<.venv/paddle_cuda)
  if [[ -z $cuda ]]; then
    "$serve_python" -m pip install --no-deps -r $lock
    return
  fi
  # The GPU build is only on Paddle's own index, and pins its own CUDA libraries.
  grep -v ^paddlepaddle== $lock >.venv/serve/without_paddle.lock &&
    "$serve_python" -m pip install --no-deps -r .venv/serve/without_paddle.lock &&
    "$serve_python" -m pip install "$(sed -n 's/^paddlepaddle==/paddlepaddle-gpu==/p' $lock)" \
      --index-url "https://www.paddlepaddle.org.cn/packages/stable/$cuda/"
}

install_server() {
  "${PYTHON:-python3}" -c 'import sys; (3, 10) <= sys.version_info < (3, 14) or sys.exit("Set PYTHON to a Python from 3.10 to 3.13.")' &&
    rm -rf .venv/serve .venv/test .venv/build_ops.done .venv/install_test_tools.done &&
    "${PYTHON:-python3}" -m venv .venv/serve &&
    install_locked_packages &&
    echo "$root" >"$(site_packages "$serve_python")/checkout.pth"
}

build_ops() {
  command -v "${CXX:-g++}" || { echo "A C++ compiler is needed: install g++, or set CXX." && return 1; }
  rm -rf build && "$serve_python" setup.py build_ext --inplace && rm -rf build
}

install_test_tools() {
  "$serve_python" -m venv --clear .venv/test &&
    printf '%s\n' "$root" "$(site_packages "$serve_python")" >"$(site_packages "$test_python")/serve.pth" &&
    # torch's own dependencies differ from machine to machine, so they are not locked.
    "$test_python" -m pip install -r requirements/test.lock torch==2.13.0
}

install_router() {
  "$serve_python" -m venv --clear .venv/router &&
    .venv/router/bin/python -m pip install --no-deps -r requirements/router.lock
}

install_paddlenlp() {
  "$serve_python" -m venv --clear .venv/paddlenlp &&
    .venv/paddlenlp/bin/python -m pip install --no-deps -r requirements/paddlenlp.lock
}

# prepare serve|router|paddlenlp|test. Two scripts that start together take turns.
prepare() {
  mkdir -p "$root/.venv"
  {
    flock 9
    [[ -f $serve_python ]] || rm -f "$root/.venv/install_server.done"
    touch "$root/.venv/paddle_cuda"
    [[ -v PADDLE_CUDA ]] && printf %s "$PADDLE_CUDA" >"$root/.venv/paddle_cuda"
    when_changed install_server "Installing the server's packages (first run only)..." \
      requirements/serve.lock .venv/paddle_cuda
    # pip uses one core, so the longest install runs beside the other steps.
    if [[ $1 == paddlenlp || $1 == test ]]; then
      when_changed install_paddlenlp "Installing PaddleNLP (first run only)..." requirements/paddlenlp.lock
    fi &
    local paddlenlp=$!
    compgen -G "$root/fastdeploy_lite/model_executor/ops/*.so" >/dev/null || rm -f "$root/.venv/build_ops.done"
    when_changed build_ops "Building the custom ops (about a minute)..." \
      setup.py custom_ops fastdeploy_lite/layout.h
    if [[ $1 == router || $1 == test ]]; then
      when_changed install_router "Installing vllm-router (first run only)..." requirements/router.lock
    fi
    if [[ $1 == test ]]; then
      when_changed install_test_tools "Installing the test tools (first run only)..." requirements/test.lock
    fi
    wait $paddlenlp
  } 9>"$root/.venv/lock"
}
