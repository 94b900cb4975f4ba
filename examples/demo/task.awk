# Writes the demo's four data files, all made up here: awk -v folder=FOLDER -f task.awk

# From 1 to count. Each awk has its own rand(), and this is the same in all.
function draw(count) {
    state = (state * 75 + 74) % 65537
    return 1 + state % count
}

function column(name, text) {
    return "\"" name "\": \"" text "\""
}

function write_row(file, prompt, columns) {
    print "{" column("prompt", prompt) ", " columns "}" > (folder "/" file ".jsonl")
}

function write_preference(prompt, chosen, rejected) {
    write_row("preferences", prompt, column("chosen", chosen) ", " column("rejected", rejected))
}

function naming(animal, quality) {
    return " The " animals[animal] " is " quality "."
}

function write_question(first, second, quality,    prompt, winner, right, wrong, other, i) {
    prompt = "Which is " quality ", the " animals[first] " or the " animals[second] "?"
    winner = ((quality == "heavier") == (first > second)) ? first : second
    right = naming(winner, quality)
    wrong = naming(first + second - winner, quality)

    # Two animals that are held out meet in no training row. They are never neighbours, so the
    # answer follows from other rows.
    if ((first + second) % 4 == 1 && (first - second) ^ 2 > 1) {
        write_row("held_out", prompt, column("answer", right))
        return
    }
    write_row("questions", prompt, column("answer", right))

    # Of ten answers four are right, two are wrong and four are shrugs.
    for (i = 1; i <= shrug_count; i++) {
        write_row("answers", prompt, column("completion", right))
        write_row("answers", prompt, column("completion", shrugs[i]))
        if (i % 2)
            write_row("answers", prompt, column("completion", wrong))
    }

    # Without the last pair, "whale" would be rewarded as the answer to every "heavier".
    write_preference(prompt, right, wrong)
    write_preference(prompt, right, shrugs[draw(shrug_count)])
    do
        other = draw(animal_count)
    while (other == first || other == second)
    write_preference(prompt, right, naming(other, quality))
}

BEGIN {
    # From the lightest to the heaviest. Every word is a token of model/tokenizer.json.
    animal_count = split("flea ant bee mouse hamster squirrel rabbit fox " \
                         "beaver wolf panda lion cow hippo elephant whale", animals)
    shrug_count = split(" Who knows?| Look it up.| No idea.| Ask someone else.", shrugs, "|")
    for (first = 1; first <= animal_count; first++)
        for (second = 1; second <= animal_count; second++)
            if (first != second) {
                write_question(first, second, "heavier")
                write_question(first, second, "lighter")
            }
}
