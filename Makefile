PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := $(PIP) --constraint constraints.txt
ON_LINUX_X86 := sys_platform == 'linux' and platform_machine == 'x86_64'
EXTRAS := train,viewers,test,dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell echo ,)tensorrt-rtx)

.PHONY: demo test test-cpus test-cart test-installs lint model sample denoiser iq-sample channel-sample

demo: .venv/runtime.ready
	$(BIN)/usct-edge demo

# On a release machine with a GPU: make test PYTEST_FLAGS=--require-gpu
test: .venv/development.ready
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(PYTEST_FLAGS)

# On two cores, `make test` has one thread for each worker, and the widest instructions. This is the other extreme.
BASELINE := ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2
test-cpus: .venv/development.ready
	$(BASELINE) OMP_NUM_THREADS=2 $(BIN)/pytest $(PYTEST_FLAGS)

# The cart's tests as JetPack 6 would run them: Python 3.10, NumPy 1.26, and no PyTorch.
CART_TESTS := $(addprefix tests/runtime/,channels commands probes readers service stream writers models/mux/test_uncertainty.py \
	backends/test_installs.py backends/test_jetson.py)
test-cart: .venv-cart/ready
	.venv-cart/bin/pytest $(CART_TESTS) -p no:cacheprovider $(PYTEST_FLAGS)

# It is made by the manual's own steps for a Jetson, and then pointed at this tree.
# Numba's cache stays out of the first install, where pip would leave it behind to hide this tree.
.venv-cart/ready: pyproject.toml docs/install.md .ci/installs.py | .venv/development.ready
	NUMBA_CACHE_DIR=$(CURDIR)/.venv/numba $(BIN)/python .ci/installs.py jetpack6 .venv-cart
	.venv-cart/bin/pip install --quiet --disable-pip-version-check --editable '.[jetpack6,viewers,test]'
	touch $@

# The second downloads PyTorch 2.11 and its CUDA libraries, about 3 GB.
test-installs: .venv/development.ready
	$(BIN)/python .ci/installs.py resolve
	$(BIN)/python .ci/installs.py lowest

# mypy cannot follow setuptools' package-dir, so it gets a link that is named after the package.
lint: .venv/development.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/typing && ln -sfn ../.. .venv/typing/usct_edge
	cd .venv/typing && ../bin/mypy --config-file ../../pyproject.toml -p usct_edge.runtime -p usct_edge.training -p usct_edge.export -p usct_edge.calibration

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime.ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable .
	touch $@

# The tests hold our TensorRT double to the names and signatures of these two releases' bindings.
.venv/development.ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS)]'
	$(PIP) --no-deps --upgrade --target .venv/tensorrt/10 "tensorrt-cu12-bindings==10.3.0; $(ON_LINUX_X86) and python_version < '3.13'"
	$(PIP) --no-deps --upgrade --target .venv/tensorrt/11 "tensorrt-cu13-bindings==11.4.0.106; $(ON_LINUX_X86)"
	touch $@ .venv/runtime.ready

# The recipe of the bundled model, which goes on from release 0.3.0's weights. It needs no GPU, and 45 GB under DATA.
# If it is stopped, the same command resumes it.
DATA ?= build/model
model: .venv/development.ready
	$(BIN)/usct-edge simulate usct --output $(DATA)/phantoms --count 10256 --compact
	git show 09c1f7a:runtime/bundled/mux.pt > $(DATA)/mux-0.3.0.pt
	$(BIN)/usct-edge train mux --data $(DATA)/phantoms --continue-from $(DATA)/mux-0.3.0.pt --device cpu \
		--epochs 27.5 --learning-rate 0.002 --output $(DATA)/mux.pt
	cp $(DATA)/mux.pt runtime/bundled/mux.pt
	$(BIN)/usct-edge export onnx mux --output runtime/bundled/mux.onnx --overwrite

# The bundled scan: a phantom that training never sees, from the fine solver, through a 16-bit converter with half a count of noise.
sample: .venv/development.ready
	$(BIN)/usct-edge simulate usct --output build/sample --count 2 --seed 7 --fidelity fine --dtype float16
	$(BIN)/python -c "import numpy as np; \
	x, sos = (np.load(f'build/sample/{kind}/pelvis_7_000001_{kind}.npy').squeeze().astype('f4') for kind in ('data', 'sos')); \
	np.savez_compressed('runtime/bundled/sample.npz', waveforms=(x / abs(x).max() * 32000 + np.random.default_rng(0).normal(0, 0.5, x.shape)).round().astype('i2'), sos=sos.round().astype('i2'))"

# The recipe of the weights that every edge denoiser starts from.
denoiser: .venv/development.ready
	$(BIN)/usct-edge train a2a-start --scanners 260 --size 192 --minutes 32 --batch 8 --output runtime/bundled/a2a.pt --overwrite
	$(BIN)/usct-edge export onnx a2a --retrace --output runtime/bundled/a2a.onnx --overwrite

# The bundled IQ, from PyMUST, which had no part in those weights. It is stored as 16-bit I and Q.
iq-sample: .venv/development.ready
	$(BIN)/usct-edge simulate sau --scene lesions --size 144 --seed 7 --output build/iq.npz --overwrite
	$(BIN)/python -c "import numpy as np; scene = dict(np.load('build/iq.npz')); scale = 100 / scene['iq'].std(); \
	pairs = lambda iq: (np.stack([iq.real, iq.imag], -1) * scale).round().astype('i2'); \
	scene.update(iq=pairs(scene['iq']), clean_compound=pairs(scene.pop('clean').mean(0))); \
	np.savez_compressed('runtime/bundled/iq.npz', **scene)"

# The demo's scan, as 8-bit RF. It leaves out the last samples, which no pixel reads, and a bit that holds only noise.
channel-sample: .venv/development.ready
	$(BIN)/usct-edge simulate sau --scene tissue --array linear --channels --snr-db 8 --output build/channels.npz --overwrite
	$(BIN)/python -c "import numpy as np; scene = dict(np.load('build/channels.npz')); rf = scene['channels'][:, :980]; \
	scale = 63 / abs(rf).max(); clean = scene.pop('clean').mean(0) * scale; \
	scene.update(channels=(rf * scale).round().astype('i1'), clean_compound=np.stack([clean.real, clean.imag], -1).round().astype('i2')); \
	np.savez_compressed('runtime/bundled/channels.npz', **scene)"

include release.mk
