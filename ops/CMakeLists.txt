flatgrad_list(ops/families.inc families)
flatgrad_room(primitives fast primitives ON graph)
target_sources(flatgrad_primitives PRIVATE ${FLATGRAD_LAPACK_OBJECT})
flatgrad_room(ops small language support families vocabulary . ON primitives)
