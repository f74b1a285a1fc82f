from tests.lab import wait_for


def on_hold(sender, address):
    """Puts the message on hold, between two attempts, and returns its queue ID."""
    queue_id = sender.wait_for_deferral(address)["queue_id"]

    def hold():
        sender.tool("postsuper", "-h", queue_id, "deferred")
        return (sender.queue_dir / "hold" / queue_id).exists()

    wait_for(hold)
    return queue_id


def one_request(posts):
    """A receiver delivers once however often it sees this."""
    return len({(post.key, bytes(post.body)) for post in posts}) == 1
