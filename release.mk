# The release gate. `make release` needs no GPU, and leaves everything in dist/. `make release-gpu` then runs it on one.
USCT := $(BIN)/usct-edge
FRAMES := build/release
MODELS := mux a2a
REDUCED := fp16 int8

.PHONY: release release-gpu release-frames

# Calibration and verification each get frames of their own, from seeds that no training used.
release-frames: .venv/development.ready
	$(USCT) simulate usct --output $(FRAMES)/calibrate/mux --count 9 --seed 101 --dtype float16
	$(USCT) simulate usct --output $(FRAMES)/verify/mux --count 3 --seed 102 --dtype float16
	set -e; n=0; for case in "calibrate star 8 0" "calibrate cysts 2 30" "calibrate wires 4 10" "calibrate lesions 3 20" \
		"calibrate circle 6 10" "calibrate lesions 8 5" "verify star 2 15" "verify wires 5 25"; do \
		set -- $$case; n=$$((n + 1)); \
		$(USCT) simulate sau --output $(FRAMES)/$$1/a2a/$$n.npz --scene $$2 --apertures $$3 --snr-db $$4 --seed 10$$n --overwrite; \
	done

release: release-frames
	rm -rf dist && mkdir -p dist/models dist/reports
	$(BIN)/python -m build --wheel --no-isolation --outdir dist > build/wheel.log
	set -e; for model in $(MODELS); do \
		$(USCT) export onnx $$model --retrace --output dist/models/$$model-fp32.onnx --json > dist/reports/$$model-export.json; \
		for precision in $(REDUCED); do \
			$(USCT) calibrate dist/models/$$model-fp32.onnx --data $(FRAMES)/calibrate/$$model --precision $$precision \
				--output dist/models/$$model-$$precision.onnx --json > dist/reports/$$model-$$precision-calibrate.json; \
		done; \
		for name in $$model-fp32 $(addprefix $$model-,$(REDUCED)); do \
			verify="$(USCT) verify runtime/bundled/$$model.pt dist/models/$$name.onnx --picture dist/reports/$$name.png"; \
			$$verify --junit dist/reports/$$name-built-in.xml; \
			$$verify --junit dist/reports/$$name-frames.xml --input $(FRAMES)/verify/$$model; \
			$(USCT) export tensorrt dist/models/$$name.onnx --package tensorrt_rtx --output $(FRAMES)/$$name.plan --overwrite \
				--json > dist/reports/$$name-compile.json; \
		done; \
	done
	cd dist && sha256sum *.whl models/* reports/* > SHA256SUMS

# For a machine whose own Python has TensorRT, both CUDA bindings, and ONNX Runtime's CUDA libraries. A Jetson has no
# such libraries, so there: make release-gpu GPU_TESTS="gpu and not onnx_cuda"
# GPU_EXTRA is the platform's own, from docs/install.md.
GPU_TESTS ?= gpu
GPU_EXTRA ?= tensorrt
release-gpu:
	cd dist && sha256sum --check --quiet SHA256SUMS
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/pip install --quiet --upgrade pip
	.venv-gpu/bin/pip install --quiet --editable '.[train,viewers,test,dev,$(GPU_EXTRA),pycuda]'
	rm -rf build/gpu && mkdir -p build/gpu
	.venv-gpu/bin/usct-edge doctor --prove --output build/gpu/doctor.json
	set -e; for model in dist/models/*.onnx; do \
		name=build/gpu/$$(basename $$model .onnx); \
		.venv-gpu/bin/usct-edge export tensorrt $$model --output $$name.plan; \
		.venv-gpu/bin/usct-edge verify $$model $$name.plan --junit $$name.xml --picture $$name.png --device cpu; \
		.venv-gpu/bin/usct-edge bench --engine $$name.plan --json > $$name-bench.json; \
	done
	.venv-gpu/bin/pytest --require-gpu -m gpu -k "$(GPU_TESTS)" --junitxml build/gpu/tests.xml
