// The library's version, and the mark of what it exports. For C and C++.
#pragma once

// The build and the wheel read their version from this line.
#define FLATGRAD_VERSION "1.1.0"

#define FLATGRAD_API __attribute__((visibility("default")))
