# The programs of earlier releases, which must build and run unchanged.
set(kept ${CMAKE_CURRENT_SOURCE_DIR}/1)

add_library(release_1_plugin MODULE 1/plugin.c)
target_include_directories(release_1_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(release_1_plugin PRIVATE m)
set(plugin $<TARGET_FILE:release_1_plugin>)

foreach(language c cc)
  add_executable(release_1_${language} 1/program.${language})
  target_compile_options(release_1_${language} PRIVATE -O0)
  target_link_libraries(release_1_${language} PRIVATE flatgrad::flatgrad)
  add_test(NAME release_1_${language} COMMAND release_1_${language} ${plugin}
           WORKING_DIRECTORY ${kept})
endforeach()
add_test(NAME release_1_sh COMMAND ${kept}/program.sh $<TARGET_FILE:flatgrad> ${plugin}
         WORKING_DIRECTORY ${kept})

flatgrad_python_test(release_1_py ${kept}/program.py ${kept})
flatgrad_python_test(release_1_files ${kept}/files.py ${kept} $<TARGET_FILE:flatgrad>)
flatgrad_python_test(release_1_surface ${CMAKE_CURRENT_SOURCE_DIR}/surface.py ${kept}
                     $<TARGET_FILE:flatgrad> $<TARGET_FILE:flatgrad_shared> surface.txt)
flatgrad_python_test(release_1_export ${kept}-export/resume.py ${kept}-export $<TARGET_FILE:flatgrad>)
flatgrad_python_test(release_1_merged ${kept}-export/resume.py ${kept}-merged $<TARGET_FILE:flatgrad>)

flatgrad_python_test(release_1.1_files ${kept}.1/files.py ${kept}.1)
flatgrad_python_test(release_1.1_surface ${CMAKE_CURRENT_SOURCE_DIR}/surface.py ${kept}.1
                     $<TARGET_FILE:flatgrad> $<TARGET_FILE:flatgrad_shared> surface.txt)
