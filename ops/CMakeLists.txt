flatgrad_list(ops/families.inc families)
flatgrad_room(primitives -O2 primitives ON graph)
target_sources(flatgrad_primitives PRIVATE ${FLATGRAD_LAPACK_OBJECT})
flatgrad_room(ops -Os language support families vocabulary . ON primitives)
