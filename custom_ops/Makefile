# The kernels behind their C interface, without Paddle, for tests. The product is built by setup.py.
#   cuda.so      the CUDA and CPU kernels
#   emulated.so  the same sources, with the CUDA kernels run on the CPU
#   cpu.so       the CPU kernels alone, for SANITIZE=thread
# With SANITIZE=address or thread, they are built with that sanitizer in a folder of that name.
BUILT := ../.venv/kernels$(SANITIZE:%=/%)
# One of each generation that the toolkit knows. setup.py adds 89 and 100, which take the same source.
ARCHS ?= 80 90 $(patsubst sm_%,%,$(filter sm_120,$(shell nvcc --list-gpu-code 2>/dev/null)))
CXXFLAGS := -std=c++17 -O3 -fPIC -Wall -Wextra -Werror -ffp-contract=off -fno-math-errno -fno-strict-aliasing
# Less optimization compiles sooner, but makes the compiler's guesses about uninitialized values worse.
SANITIZED := -O1 -g1 -fno-sanitize-recover=all -Wno-maybe-uninitialized
ifeq ($(SANITIZE),address)
CXXFLAGS += $(SANITIZED) -fsanitize=address,undefined
# It cannot follow the emulator from one stack to another.
EMULATED := --param=asan-stack=0
else ifeq ($(SANITIZE),thread)
CXXFLAGS += $(SANITIZED) -fsanitize=thread
else
# A load that a GPU would refuse as misaligned stops the emulator too, which is told of every access.
WATCHED := -fsanitize=alignment,bounds,thread -fsanitize-undefined-trap-on-error \
	--param=tsan-instrument-func-entry-exit=0 -fno-threadsafe-statics
endif
NVCCFLAGS := -std=c++17 -O3 -lineinfo -Werror=all-warnings -Xcompiler=-fPIC,-Wall,-Wextra,-Werror \
	$(foreach sm,$(ARCHS),-gencode=arch=compute_$(sm),code=sm_$(sm))
# CUBLAS is the folder of a cuBLAS wheel, for a toolkit that lacks the library.
BLAS := $(if $(CUBLAS),-I$(CUBLAS)/include -L$(CUBLAS)/lib -Xlinker=-rpath=$(CUBLAS)/lib \
	-l:$(notdir $(wildcard $(CUBLAS)/lib/libcublasLt.so.*)),-lcublasLt)

HEADERS := Makefile ../fastdeploy_lite/layout.h $(shell find . -name '*.h' -o -name '*.cuh')
HOST := $(patsubst %,$(BUILT)/%.o,$(wildcard common/*.cc cpu_ops/*.cc))
KERNELS := $(wildcard gpu_ops/*.cu)

$(BUILT)/cuda.so: $(HOST) $(KERNELS:%=$(BUILT)/%.o)
	nvcc -shared $^ $(BLAS) -o $@

$(BUILT)/emulated.so: $(HOST) $(BUILT)/gpu_ops/emulator/emulator.cc.o \
		$(patsubst %,$(BUILT)/%.emulated.o,$(filter-out %/blas.cu,$(KERNELS)))
	$(CXX) $(CXXFLAGS) -shared -Wl,-Bsymbolic $^ -pthread -o $@

$(BUILT)/cpu.so: $(HOST)
	$(CXX) $(CXXFLAGS) -shared $^ -pthread -o $@

$(BUILT)/gpu_ops/%: CXXFLAGS += $(EMULATED)

$(BUILT)/%.cc.o: %.cc $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(if $(filter thread,$(SANITIZE)),,-DFD_WITH_CUDA) -c $< -o $@

$(BUILT)/%.cu.o: %.cu $(HEADERS)
	@mkdir -p $(@D)
	nvcc $(NVCCFLAGS) $(BLAS) -c $< -o $@

$(BUILT)/%.cu.emulated.o: %.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(WATCHED) -x c++ -c $< -o $@
