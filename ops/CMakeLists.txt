flatgrad_list(ops/families.inc families)
flatgrad_room(primitives -O2 primitives ON graph)
flatgrad_room(ops -O1 language support families vocabulary . ON primitives)
