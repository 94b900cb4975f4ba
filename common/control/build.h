// Tells builds apart: the version, and a digest of the programs' source and compiler.
#pragma once

extern const char baton_build[];
