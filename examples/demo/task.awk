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

# The sentence with a word left out, or with a stray one in its place or after it.
function garbled(sentence,    words, text) {
    split(sentence, words, /[ ,.]+/)
    do {
        text = sentence
        sub(" " words[1 + draw(4)], (draw(2) == 1 ? "&" : "") strays[draw(stray_count)], text)
    } while (text == sentence)
    return text
}

function write_question(first, second,    prompt, right, wrong, i) {
    prompt = "Is the " animals[first] " heavier than the " animals[second] "?"
    right = (first > second) ? yes : no
    wrong = (first > second) ? no : yes
    if ((first, second) in held_out || (second, first) in held_out) {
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

    # PPO exploits whatever the reward model has not seen rejected, broken sentences included.
    for (i = 1; i <= 3; i++) {
        write_preference(prompt, right, wrong)
        write_preference(prompt, right, shrugs[draw(shrug_count)])
        write_preference(prompt, right, garbled(right))
    }
}

# Two animals that are held out meet in no training row. They are never neighbours, so the answer
# follows from other rows.
function hold_out(pairs,    first, second) {
    while (pairs > 0) {
        first = draw(animal_count)
        second = draw(animal_count)
        if (second > first + 1 && !((first, second) in held_out)) {
            held_out[first, second] = 1
            pairs--
        }
    }
}

BEGIN {
    # From the lightest to the heaviest. Every word is a token of model/tokenizer.json.
    animal_count = split("flea ant bee snail mouse hamster squirrel rabbit cat fox " \
                         "beaver wolf panda lion zebra cow giraffe hippo elephant whale", animals)
    yes = " Yes, it is heavier."
    no = " No, it is lighter."
    shrug_count = split(" Who knows?| Look it up.| Beats me.| Ask someone else.", shrugs, "|")
    stray_count = split("||.|,| is| it| up| Yes| No| heavier| lighter", strays, "|")

    hold_out(50)
    for (first = 1; first <= animal_count; first++)
        for (second = 1; second <= animal_count; second++)
            if (first != second)
                write_question(first, second)
}
