"use strict";

document.addEventListener("click", async (event) => {
    const button = event.target.closest(".wf-command button");
    if (!button) {
        return;
    }
    const code = button.previousElementSibling;
    try {
        await navigator.clipboard.writeText(code.textContent);
    } catch {
        // Without HTTPS there is no clipboard, so the command is selected instead.
        getSelection().selectAllChildren(code);
        return;
    }
    button.dataset.label ??= button.textContent;
    button.textContent = button.dataset.copied;
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
});
