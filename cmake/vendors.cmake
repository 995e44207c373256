# The toolchains of Iluvatar (corex) and MetaX (maca), which build the simt tier alone. CMake does not
# know them as CUDA compilers, so each source is compiled by a command of its own.

if(OPFORGE_VENDOR STREQUAL "corex")
  set(root_variable COREX_ROOT)
  set(root /usr/local/corex)
  set(compilers bin/clang++)
  set(runtimes cudart)
  set(OPFORGE_CUDA_VERSION 10.2)
  set(OPFORGE_CUDA_ARCHITECTURES ivcore10)
else()
  set(root_variable MACA_PATH)
  set(root /opt/maca)
  set(compilers tools/cu-bridge/bin/cucc mxgpu_llvm/bin/mxcc)
  set(runtimes runtime_cu symbol_cu mcruntime) # The first two are CUDA's API over the third.
  set(OPFORGE_CUDA_VERSION 11.6)
  set(OPFORGE_CUDA_ARCHITECTURES maca)
endif()
if(${root_variable})
  set(root "${${root_variable}}")
elseif(NOT "$ENV{${root_variable}}" STREQUAL "")
  set(root "$ENV{${root_variable}}")
endif()
# So that a later run of CMake, without the environment variable, finds the same toolkit.
set(${root_variable} "${root}" CACHE PATH "The vendor's toolkit")

foreach(compiler IN LISTS compilers)
  if(NOT OPFORGE_VENDOR_COMPILER AND EXISTS "${root}/${compiler}")
    set(OPFORGE_VENDOR_COMPILER "${root}/${compiler}")
  endif()
endforeach()
if(NOT OPFORGE_VENDOR_COMPILER)
  unset(${root_variable} CACHE)
  list(JOIN compilers " or " compilers)
  message(FATAL_ERROR "OPFORGE_VENDOR is ${OPFORGE_VENDOR}, but '${root}' has no ${compilers}: "
                      "set ${root_variable} to the folder of the toolkit")
endif()

if(OPFORGE_VENDOR STREQUAL "corex")
  set(vendor_flags -DOPFORGE_COREX --cuda-gpu-arch=ivcore10 "--cuda-path=${root}")
elseif(OPFORGE_VENDOR_COMPILER MATCHES "mxcc$")
  set(vendor_flags -DOPFORGE_MACA -x maca "--maca-path=${root}" "-I${root}/tools/cu-bridge/include")
else()
  set(vendor_flags -DOPFORGE_MACA)
endif()
separate_arguments(extra_flags UNIX_COMMAND "$ENV{CUDAFLAGS}")
set(OPFORGE_VENDOR_FLAGS "${extra_flags}" CACHE STRING "More flags for the vendor's compiler")
set(OPFORGE_VENDOR_LIBRARIES "${runtimes}" CACHE STRING "The vendor's runtime libraries")
set(vendor_library_folders "${root}/lib64" "${root}/lib")

# Compiles the sources that follow `target`, and links them into it with the vendor's runtime.
function(opforge_add_vendor_sources target)
  set(definitions "$<TARGET_PROPERTY:opforge_internal,INTERFACE_COMPILE_DEFINITIONS>")
  foreach(source IN LISTS ARGN)
    get_filename_component(name "${source}" NAME_WE)
    add_custom_command(
      OUTPUT ${name}.o
      # The compiler itself looks for its toolkit in this variable.
      COMMAND "${CMAKE_COMMAND}" -E env "${root_variable}=${root}"
              "${OPFORGE_VENDOR_COMPILER}" ${vendor_flags} ${OPFORGE_VENDOR_FLAGS} -std=c++17 -O3
              -fPIC -fvisibility=hidden "-I${PROJECT_SOURCE_DIR}/src" "-I${PROJECT_SOURCE_DIR}/include"
              "-D$<JOIN:${definitions},;-D>" -MD -MF ${name}.d -c "${source}" -o ${name}.o
      DEPENDS "${source}" DEPFILE ${name}.d COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  endforeach()
  target_link_directories(${target} PRIVATE ${vendor_library_folders})
  target_link_libraries(${target} PRIVATE ${OPFORGE_VENDOR_LIBRARIES})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${vendor_library_folders}")
endfunction()
