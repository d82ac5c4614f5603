# The kernels behind their C interface, without Paddle, for tests. The product is built by setup.py.
#   cuda.so      the CUDA and CPU kernels
#   emulated.so  the same sources, with the CUDA kernels run on the CPU
BUILT := ../.venv/kernels
ARCHS ?= 80 89 90
CXXFLAGS := -std=c++17 -O3 -fPIC -Wall -Wextra -Werror -ffp-contract=off -fno-math-errno -fno-strict-aliasing
NVCCFLAGS := -std=c++17 -O3 -lineinfo -Werror=all-warnings -Xcompiler=-fPIC,-Wall,-Wextra,-Werror \
	$(foreach sm,$(ARCHS),-gencode=arch=compute_$(sm),code=sm_$(sm))
# CUBLAS is the folder of a cuBLAS wheel, for a toolkit that lacks the library.
BLAS := $(if $(CUBLAS),-I$(CUBLAS)/include -L$(CUBLAS)/lib -Xlinker=-rpath=$(CUBLAS)/lib \
	-l:$(notdir $(wildcard $(CUBLAS)/lib/libcublasLt.so.*)),-lcublasLt)

HEADERS := $(shell find . -name '*.h' -o -name '*.cuh')
HOST := $(patsubst %,$(BUILT)/%.o,$(wildcard common/*.cc cpu_ops/*.cc))
KERNELS := $(wildcard gpu_ops/*.cu)

$(BUILT)/cuda.so: $(HOST) $(KERNELS:%=$(BUILT)/%.o)
	nvcc -shared $^ $(BLAS) -o $@

$(BUILT)/emulated.so: $(HOST) $(BUILT)/gpu_ops/emulator/emulator.cc.o \
		$(patsubst %,$(BUILT)/%.emulated.o,$(filter-out %/blas.cu,$(KERNELS)))
	$(CXX) -shared -Wl,-Bsymbolic $^ -pthread -o $@

$(BUILT)/%.cc.o: %.cc $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -DFD_WITH_CUDA -c $< -o $@

$(BUILT)/%.cu.o: %.cu $(HEADERS)
	@mkdir -p $(@D)
	nvcc $(NVCCFLAGS) $(BLAS) -c $< -o $@

# A load that a GPU would refuse as misaligned stops the emulator too.
$(BUILT)/%.cu.emulated.o: %.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -x c++ -c $< -o $@
