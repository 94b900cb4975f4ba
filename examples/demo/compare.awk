# Shows answers side by side and counts the right ones: awk -f compare.awk BEFORE.jsonl AFTER.jsonl
# Fails unless the count rose by a quarter of the questions. -v colour=1 is for a terminal.

# Enough JSON for these samples, whose texts hold no quotes.
function field(name,    text) {
    match($0, "\"" name "\": (\"[^\"]*|[0-9.]+)")
    text = substr($0, RSTART + length(name) + 4, RLENGTH - length(name) - 4)
    sub(/^" ?/, "", text)
    return text
}

function paint(text, good) {
    return colour ? "\033[" (good ? 32 : 31) "m" text "\033[0m" : text
}

function cell(side, row, width) {
    return paint(sprintf("%s %-" width "s", right[side, row] ? "+" : "-", answers[side, row]),
                 right[side, row])
}

function show_count(title, side,    bar, i) {
    for (i = 0.5; i < 40; i++)
        bar = bar (i < 40 * count[side] / rows ? "#" : ".")
    printf "%-11s %s %3d of %d right\n", title, bar, count[side], rows
}

FNR == 1 {
    side++
}

{
    rows = FNR
    row = field("row") + 0
    questions[row] = field("prompt")
    answers[side, row] = field("completion")
    count[side] += right[side, row] = field("reward") + 0
}

END {
    printf "%-48s %-27s %s\n", "question", "before PPO", "after PPO"
    for (row = 0; row < rows; row += 9)
        printf "%-48s %s %s\n", questions[row], cell(1, row, 25), cell(2, row, 1)
    print ""
    show_count("before PPO", 1)
    show_count("after PPO", 2)
    exit count[2] - count[1] < rows / 4
}
