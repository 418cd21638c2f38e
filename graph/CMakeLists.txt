flatgrad_room(graph -O2 . ON base)
