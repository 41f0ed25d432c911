"""What people call the columns of their tables, as `plain_name` spells it, likeliest first."""

import re
import unicodedata

ID_NAMES = (
    *("id", "imageid", "filename", "file", "filepath", "path", "fname", "imagename", "imagepath"),
    *("image", "img", "imgid", "videoid", "video", "clip", "scanid", "scan", "seriesid", "qid"),
    *("seriesinstanceuid", "studyinstanceuid", "exampleid", "textid", "rowid", "uid", "idx"),
)
LABEL_NAMES = (
    *("label", "target", "labels", "class", "category", "y", "classname", "labelname", "targets"),
    *("classid", "categoryid", "labelid", "diagnosis", "dx", "sentiment", "intent", "tags"),
    *("classes", "species", "breed", "grade", "rating", "score"),
)
GROUP_NAMES = ("patientid", "patient", "subjectid", "subject", "lesionid", "groupid")
SPLIT_NAMES = ("split", "set", "subset", "partition")
TEXT_NAMES = (
    *("text", "sentence", "review", "comment", "commenttext", "content", "body", "message"),
    *("tweet", "question", "questiontext", "query", "utterance", "document", "excerpt"),
)
TEXT_PAIRS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
)
KNOWN_NAMES = frozenset(
    (*ID_NAMES, *LABEL_NAMES, *GROUP_NAMES, *TEXT_NAMES, *(n for pair in TEXT_PAIRS for n in pair))
)


def plain_name(name: str) -> str:
    """`Image ID`, `image_id` and `imageId` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())
