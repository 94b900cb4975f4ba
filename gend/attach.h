// gend as users run it: it lends this host's device to a job that is running elsewhere.
#pragma once

int attach_main(int argc, char **argv);
