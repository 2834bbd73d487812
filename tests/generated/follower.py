"""Follows the feed of a random graph, and checks the index against what the reviewer saw."""

from ..support.listings import assert_index_agrees


def label(question):
    return question["name"], question["price"]


class Follower:
    def __init__(self, app, world, random):
        self.app, self.world, self.random = app, world, random
        self.eagerness = random.choice([1, 1, 0.3, 0])  # the chance of a catch-up at each check
        self.events = []
        self.ever_listed = {}  # when each question was asked, by label
        self.listed_at_a_catch_up = set()
        app.call(app.saver(), "create_index")

    def check(self, status):
        catches_up = status.state == "done" or self.random.random() < self.eagerness
        questions = assert_index_agrees(self.app, catches_up=catches_up)["questions"]
        assert {q.id: q.value for q in questions} == {q.id: q.value for q in status.interrupts}
        for question in questions:
            first_time = self.ever_listed.setdefault(label(question.value), question.asked_at)
            assert question.asked_at == first_time, question
        if catches_up:
            listed = {label(question.value) for question in questions}
            self.listed_at_a_catch_up |= listed
            cursor = self.events[-1].cursor if self.events else None
            self.events += self.app.events(after=cursor)
            assert self.events == self.app.events()
            self.check_events(listed, is_done=status.state == "done")

    def labels(self, kind):
        return [label(event.question) for event in self.events if event.kind == kind]

    def check_events(self, listed, is_done):
        asked, answered, closed = map(self.labels, ("asked", "answered", "closed"))
        assert len(set(asked)) == len(asked)
        # A question that changed before any reader came has left no trace in the store.
        assert self.listed_at_a_catch_up <= set(asked) <= self.ever_listed.keys()
        assert len(set(closed)) == len(closed)
        assert listed.isdisjoint(closed)

        answers = [(e.answer, e.question) for e in self.events if e.kind == "answered"]
        on_record = [(r.answer, r.question) for r in self.app.answers() if r.outcome != "unused"]
        assert len(dict(answers)) == len(answers)
        assert [answer for answer in answers if answer not in on_record] == []
        if is_done:
            assert dict(answers) == dict(on_record)
            assert dict(answers).keys() >= self.world.seen.keys()
            assert set(asked) == {*answered, *closed}

        opened = set()
        for event in self.events:
            if event.kind == "asked":
                opened.add(label(event.question))
            assert label(event.question) in opened, event
