# The routines of LAPACK that flatgrad calls, as one object file, FLATGRAD_LAPACK_OBJECT.
#
# They come from the reference library's archive, and stand on the BLAS of ops/primitives/blas.cc.
# Each name gets the prefix fg_, so that neither side can meet a program's own LAPACK or BLAS.

block(PROPAGATE FLATGRAD_LAPACK_OBJECT)
  set(routines spotf2 spotrf2 sgetrf2 sgeqr2 sorgqr sgesdd sgeev
               dpotf2 dpotrf2 dgetrf2 dgeqr2 dorgqr dgesdd dgeev dgees dtrsyl)
  list(TRANSFORM routines REPLACE ".+" "--undefined=\\0_" OUTPUT_VARIABLE wanted)
  list(TRANSFORM routines REPLACE ".+" "--keep-global-symbol=fg_\\0_" OUTPUT_VARIABLE kept)
  set(stem ${PROJECT_BINARY_DIR}/lapack)

  # LAPACK's own handler of errors would bring Fortran's runtime, and stop the process.
  file(COPY_FILE ${lapack_LIBRARY} ${stem}.a)
  execute_process(COMMAND ${CMAKE_AR} d ${stem}.a xerbla.o COMMAND_ERROR_IS_FATAL ANY)
  # LLD learns the machine from a plain object file.
  execute_process(COMMAND ${CMAKE_AR} p ${stem}.a dgees.o OUTPUT_FILE ${stem}.first.o
                  COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${CMAKE_LINKER} -r ${wanted} ${stem}.first.o ${stem}.a -o ${stem}.new.o
                  COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE ${stem}.a)
  execute_process(COMMAND ${CMAKE_NM} --extern-only --portability ${stem}.new.o
                  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\n([a-z][a-z0-9_]*_|_gfortran_[a-z0-9_]+) " symbols "\n${symbols}")
  list(TRANSFORM symbols REPLACE "\n(_?)(.*) " "\\1\\2 fg_\\2\n")
  string(JOIN "" renames ${symbols})
  file(WRITE ${stem}.names "${renames}")
  execute_process(COMMAND ${CMAKE_OBJCOPY} --redefine-syms=${stem}.names ${stem}.new.o
                  COMMAND_ERROR_IS_FATAL ANY)
  # In one call, GNU's tool and LLVM's would disagree on whether these are the old names or the new.
  execute_process(COMMAND ${CMAKE_OBJCOPY} ${kept} ${stem}.new.o COMMAND_ERROR_IS_FATAL ANY)
  file(COPY_FILE ${stem}.new.o ${stem}.o ONLY_IF_DIFFERENT)
  set(FLATGRAD_LAPACK_OBJECT ${stem}.o)
endblock()
