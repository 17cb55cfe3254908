// Adds up a token's experts. An item is a channel of a token.
// uses: items, tensor

struct Args {
    terms: Tensor,
    y: Tensor,
    top_k: u32,
    width: u32,
}

fn run_item(item: u32) {
    let token = item / args.width;
    let channel = item % args.width;
    var sum = 0.0;
    for (var choice = 0u; choice < args.top_k; choice++) {
        sum += read(sub2(args.terms, token, choice), channel);
    }
    write(sub(args.y, token), channel, sum);
}
