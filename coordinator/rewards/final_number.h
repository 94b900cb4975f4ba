// Finds the number that a text gives as its answer. docs/rewards.md has the rules.
//
// A reward must not pay for a wrong answer, so a text that can be read in two ways gives none.
#pragma once

#include "coordinator/rewards/numeral.h"

struct numeral final_number_of_completion(struct view completion);

// A row's answer may also be bare LaTeX, as MATH's are.
struct numeral final_number_of_answer(struct view answer);
